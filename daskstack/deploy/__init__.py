"""Driving Pulumi's command line."""
