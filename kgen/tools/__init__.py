"""The workbench: explaining, timing, tuning and exporting a call, and starting a new spec."""
