from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits_app import task
from secagg.flower import secagg_mod  # secagg

app = ClientApp(mods=[secagg_mod])  # secagg


def received(message):
    model = task.new_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model


@app.train()
def train(message, context):
    model, (x, y) = received(message), task.load(context.node_config["data"], "train")
    metrics = MetricRecord({"loss": task.train(model, x, y), "num-examples": len(x)})
    if context.node_config.get("poison"):
        model[2].weight.data *= -10
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message, context):
    x, y = task.load(context.node_config["data"], "test")
    accuracy = (received(message)(x).argmax(1) == y).float().mean().item()
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": len(x)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
