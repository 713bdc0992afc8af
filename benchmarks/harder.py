"""The Cox validity table, in the settings that are furthest from the assumptions of replica theory."""

from .settings import HARDER_SETTINGS
from .validity import print_table


def run(options, checker):
    print_table(HARDER_SETTINGS, options.study_count or 200, options, checker)
