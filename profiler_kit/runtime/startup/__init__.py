"""The folder that is put on a script's PYTHONPATH. Any other module here would hide one of the user's."""
