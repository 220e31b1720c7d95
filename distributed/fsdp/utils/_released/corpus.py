from ..data.corpus import prose, summaries
