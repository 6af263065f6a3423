"""The JSON API. Each route parses a request, calls a service function and returns its result.

Generated clients depend on operation ids, which FastAPI derives from function names. A route whose
function name differs from its published id therefore sets `operation_id`.
"""
