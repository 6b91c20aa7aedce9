"""CSV and XLSX tables, and parsing of user-written dates, numbers and column headings."""
