"""Figures, number formats and page rendering shared by the self-contained HTML reports."""
