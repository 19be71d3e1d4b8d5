"""What `copy_pages`, `export_pages` and `import_pages` share."""
