import json
from pathlib import Path

import torch
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp

from digits_app import task
from secagg import rules  # secagg
from secagg.flower import SecureFedAvg  # secagg

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    strategy = SecureFedAvg(  # secagg
        identity=config["identity"],  # secagg
        key_holder=config["key-holder"],  # secagg
        rule=rules.GeometricMedian() if config["robust"] else None,  # secagg
        min_available_nodes=config["sites"],
        min_train_nodes=config["sites"],
    )
    result = strategy.start(grid, ArrayRecord(task.new_model().state_dict()), config["rounds"])
    output = Path(config["output"])
    torch.save(result.arrays.to_torch_state_dict(), output / "model.pt")
    history = [
        {**result.train_metrics_clientapp[number], **metrics}
        for number, metrics in result.evaluate_metrics_clientapp.items()
    ]
    (output / "history.json").write_text(json.dumps(history))
