"""Rewrites that suit the HTP alone. They are tried before the shared ones."""

from lowerdeck.rewrites import Rewrites

REWRITES = Rewrites()
