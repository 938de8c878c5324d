"""Bytes and files to typed resource views."""
