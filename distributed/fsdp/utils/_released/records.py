from ..data.files import find_files
from ..data.records import Columns, Document, read_documents, split_document
