"""The reward audit: does reward pay for what is achieved?"""

from rollbook.analysis.audit.results import Audit, Change, Finding, Passed, Reweighting, Skipped
from rollbook.analysis.audit.run import audit_runs

__all__ = ["Audit", "Change", "Finding", "Passed", "Reweighting", "Skipped", "audit_runs"]
