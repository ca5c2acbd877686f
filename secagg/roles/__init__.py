"""The three roles of a round, and everything else that a driver needs of the protocol.

The roles take bytes and return bytes, and each object serves one round. A driver is code that
carries those bytes, such as `aggregate`, the HTTP services or the Flower strategy. It imports from
here, and never from `secagg.protocol`. Users get the classes in `secagg.roles.public`.
"""

from secagg.encoding.base import Checked
from secagg.encoding.changes import Changes
from secagg.protocol import accounting, agreement
from secagg.protocol.cohort import FEWEST
from secagg.protocol.committee import MOST_HOLDERS, Committee
from secagg.protocol.configuration import (
    DEFAULT_MAX_DEGREE,
    NO_SAMPLES,
    Bound,
    Configuration,
    as_degrees,
)
from secagg.protocol.messages.announcement import Announcement
from secagg.protocol.messages.attestation import AttestedCohort
from secagg.protocol.messages.endorsement import Endorsement
from secagg.protocol.messages.proposal import Proposal, topic_of_sums
from secagg.protocol.messages.release import ReleaseReader
from secagg.protocol.metrics import Means, usable
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import MAX_DEGREE, Parameters, read_fields
from secagg.protocol.phases import Phase
from secagg.protocol.privacy import Noise, Privacy, checked_epsilon, multiplier_for, no_metrics
from secagg.protocol.repeats import ServedSum
from secagg.protocol.schemes import Scheme, scheme_for
from secagg.protocol.sizes import SMALL_SUM, has_statements
from secagg.protocol.verification import false_result
from secagg.roles.aggregator.metrics import MetricsCollector, MetricsExchange
from secagg.roles.aggregator.polling import hand_in
from secagg.roles.aggregator.role import AggregatorRole
from secagg.roles.client import ClientRole, joined_round, model_digest, upload_id
from secagg.roles.holder_configuration import HolderConfiguration
from secagg.roles.journal import STATE, Journal, Ledger, Receipt, UploadJournal
from secagg.roles.key_holder import LIFETIME, KeyHolderRole
from secagg.roles.memory import SumMemory
from secagg.roles.result import Outcome, Progress, Result
from secagg.roles.rosters import Rosters, exposed_sites, require_hidden_sites, sum_over
from secagg.roles.verifier import (
    UnvouchedError,
    Verifiable,
    Witnesses,
    naming,
    verifiable,
    verified_result,
)
