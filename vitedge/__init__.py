"""vitedge"""
