"""pagejax in Tunix's learners. It needs the extra: pip install 'pagejax[tunix]'. See docs/rollouts.md."""

from pagejax.runtime.tunix.actor import TunixActor
from pagejax.runtime.tunix.rollout import PagejaxRollout

__all__ = ["PagejaxRollout", "TunixActor"]
