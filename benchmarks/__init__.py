"""The measurements behind the manual's figures. Run one at a time, on an idle machine."""
