"""Reports each ended round to Prometheus and to the log."""

from typing import Any

import prometheus_client as prometheus

from secagg._util.logs import log
from secagg.audit.chain import FIGURES
from secagg.audit.records import Record
from secagg.net.http.health import Health
from secagg.net.server.history import History


class Gauges:
    def __init__(self, health: Health, history: History) -> None:
        where: Any = {"registry": health.registry}
        self._ended = prometheus.Counter("secagg_rounds", "Rounds ended", ["outcome"], **where)
        self._outcomes = prometheus.Counter(
            "secagg_updates", "What became of each site's update", ["site", "outcome"], **where
        )
        self.bytes = prometheus.Counter("secagg_upload_bytes", "Bytes accepted", **where)
        number = prometheus.Gauge("secagg_round", "The last round that ended", **where)
        number.set_function(lambda: history.checkpoint.ended)
        self._metrics = prometheus.Gauge(
            "secagg_metric",
            "The last means of the sites' metrics",
            ["name"],
            registry=health.figures,
        )
        for record in filter(None, history.records(history.checkpoint.ended - 9, 10, (FIGURES,))):
            self._show(record)

    def _show(self, record: Record) -> None:
        if metrics := record.get("metrics"):
            self._metrics.clear()
            for name, value in metrics.items():
                self._metrics.labels(name).set(value)

    def observe(self, record: Record) -> None:
        self._ended.labels(record["outcome"]).inc()
        self._show(record)
        why = f": {record['reason']}" if record["reason"] else ""
        log.info("round %d %s%s", record["round"], record["outcome"], why)
        for warning in filter(None, (record["warning"], record["metrics_note"])):
            log.warning("in round %d, %s", record["round"], warning)
        for site in record["sites"]:
            self._outcomes.labels(site["name"], site["outcome"]).inc()
            if site["outcome"] in ("rejected", "outvoted", "absent"):
                log.info("  site %r: %s, as %s", site["name"], site["outcome"], site["reason"])
        for holder in record.get("excluded", ()):
            log.warning("  key holder %r: excluded, as %s", holder["name"], holder["reason"])
