"""Readers that map each format of health records to the views of `Records`."""
