"""This machine: project folders, processes, private files and installed tools."""
