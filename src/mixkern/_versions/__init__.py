"""Every private API and version test, one file for each dependency."""
