"""This package defines the settings, and reads them from keywords, mappings and YAML files."""

from leakguard.config.load import ConfigSource, load_config
from leakguard.config.model import LOG_EVERY, Config, Settings
from leakguard.config.thresholds import Threshold
from leakguard.config.units import Share

__all__ = ["LOG_EVERY", "Config", "ConfigSource", "Settings", "Share", "Threshold", "load_config"]
