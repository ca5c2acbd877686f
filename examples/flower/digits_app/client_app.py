from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from secagg.flower import secagg_mod  # secagg

app = ClientApp(mods=[secagg_mod])  # secagg


def received(message, context, part):
    """Return the task module, the model in this message, and this node's inputs and labels."""
    # Flower runs each message in a new process. Importing torch here spares a key holder's steps.
    from digits_app import task

    model = task.new_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return task, model, *task.load(context.node_config["data"], part)


@app.train()
def train(message, context):
    task, model, x, y = received(message, context, "train")
    metrics = MetricRecord({"loss": task.train(model, x, y), "num-examples": len(x)})
    if context.node_config.get("poison"):
        model[2].weight.data *= -10
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message, context):
    _, model, x, y = received(message, context, "test")
    accuracy = (model(x).argmax(1) == y).float().mean().item()
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": len(x)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
