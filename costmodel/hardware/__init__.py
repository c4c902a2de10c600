"""Machines: their descriptions, TVM's targets, and finding out which one a log or this process is on."""
