"""Three sites fit a logistic regression in NumPy alone, and share only encrypted gradients.

The model declares its tensors with `secagg.describe`, which docs/guides/plans.md explains.
"""

import numpy as np
from datasets import digits

import secagg
from secagg import describe


class LogisticRegression(describe.Model):
    features = describe.Dimension("Values in a record")
    classes = describe.Dimension("Number of classes")
    x = describe.Input("A batch of records", (None, "features"))
    y = describe.Output("Their labels", (None,))

    w = describe.Synapses("A column of weights for each class", ("features", "classes"))
    b = describe.Biases("An offset for each class", ("classes",))
    d_w = describe.Gradient("w")
    d_b = describe.Gradient("b")
    v_w = describe.Moment("Velocity of w", ("features", "classes"))
    v_b = describe.Moment("Velocity of b", ("classes",))

    def predict(self, x):
        return np.argmax(x @ self.w + self.b, axis=1)

    def backward(self, x, y, decay):
        """Set the gradients of the mean cross-entropy plus decay·|w|²/2."""
        logits = x @ self.w + self.b
        errors = np.exp(logits - logits.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(y)), y] -= 1
        self.d_w = x.T @ errors / len(y) + decay * self.w
        self.d_b = errors.mean(axis=0)

    def step(self, rate=0.2, momentum=0.9):
        self.v_w = momentum * self.v_w + self.d_w
        self.v_b = momentum * self.v_b + self.d_b
        self.w -= rate * self.v_w
        self.b -= rate * self.v_b


DECAY = 0.01


def train(shards, classes, rounds, **options):
    """Return the trained model. All sites apply the same mean gradient, so theirs stay equal."""
    # The classes are agreed in advance, since a site may lack some. The features are inferred.
    sites = [LogisticRegression(classes=classes) for _ in shards]
    for site, shard in zip(sites, shards, strict=True):
        site.observe(*shard)
    degrees = [len(y) for _, y in shards]
    for _ in range(rounds):
        for site, shard in zip(sites, shards, strict=True):
            site.backward(*shard, DECAY)
        gradients = [site.get_gradients() for site in sites]
        mean = secagg.aggregate(gradients, degrees=degrees, **options).weights
        for site in sites:
            site.set_gradients(mean)
            site.step()
    return sites[0]


def main(rounds=80):
    x, y, test_x, test_y = digits()
    cuts = [2000, 3200]
    shards = list(zip(np.split(x.astype(float), cuts), np.split(y, cuts), strict=True))
    encrypted = train(shards, 10, rounds)
    plaintext = train(shards, 10, rounds, plaintext=True)
    for name, model in (("encrypted", encrypted), ("plaintext", plaintext)):
        print(f"{name} accuracy: {np.mean(model.predict(test_x) == test_y):.1%}")
    print(f"largest difference in a weight: {np.abs(encrypted.w - plaintext.w).max():.1e}")
    return encrypted


if __name__ == "__main__":
    main()
