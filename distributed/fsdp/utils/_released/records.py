from ..data.records import Columns, Document, find_files, read_documents, split_document
