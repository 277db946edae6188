"""An operator's tools: deploy, doctor, backup, purge and admin."""
