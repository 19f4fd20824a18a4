"""collocation"""
