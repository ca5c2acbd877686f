import json
from pathlib import Path

import torch
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as strategies

from digits_app import task
from secagg import rules  # secagg
from secagg.flower import Secure  # secagg

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    stock = getattr(strategies, config["strategy"])
    strategy = stock(min_available_nodes=config["sites"], min_train_nodes=config["sites"])
    strategy = Secure(  # secagg
        strategy,  # secagg
        identity=config["identity"],  # secagg
        key_holders=config["key-holders"],  # secagg
        rule=rules.GeometricMedian() if config["robust"] else None,  # secagg
        bits=config["bits"] or None,  # secagg
    )  # secagg
    result = strategy.start(grid, ArrayRecord(task.new_model().state_dict()), config["rounds"])
    output = Path(config["output"])
    torch.save(result.arrays.to_torch_state_dict(), output / "model.pt")
    history = [
        {**result.train_metrics_clientapp[number], **metrics}
        for number, metrics in result.evaluate_metrics_clientapp.items()
    ]
    (output / "history.json").write_text(json.dumps(history))
