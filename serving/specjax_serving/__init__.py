"""Serves one specjax engine over gRPC and HTTP."""
