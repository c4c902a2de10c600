"""Where a schedule's predicted time goes, and which knob to move."""
