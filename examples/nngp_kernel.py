"""Four parties hold different pixels of the same digits, and classify them with an NNGP kernel.

The receiver learns the summed inner products. They give away every record up to one rotation that
is common to all, and so all distances between records. See docs/guides/nngp.md.
"""

import numpy as np
from datasets import digits
from nngp import Kernel, Table, classify, relu

import secagg


def partial_products(train, test, features):
    """Return one party's part of x·x′/d. It leaves out the products of two test records."""
    train, test = train.astype(float), test.astype(float)
    return {
        "train": (train @ train.T)[np.triu_indices(len(train))] / features,
        "cross": train @ test.T / features,
        "test_squares": np.square(test).sum(axis=1) / features,
    }


def kernels(kernel, total):
    """Return the train-train and train-test blocks, given the sum of `partial_products`."""
    products = np.empty((len(total["cross"]),) * 2)
    rows, columns = np.triu_indices(len(products))
    products[rows, columns] = products[columns, rows] = total["train"]
    squares = products.diagonal()
    return (
        kernel.block(products, squares, squares),
        kernel.block(total["cross"], squares, total["test_squares"]),
    )


def main(parties=4, records=1000, engine="native"):
    x, y, test_x, test_y = digits()
    test_x, test_y = np.vstack([x[records:], test_x]), np.hstack([y[records:], test_y])
    x, y, features = x[:records], y[:records], x.shape[1]
    parts = [
        partial_products(x[:, columns], test_x[:, columns], features)
        for columns in np.array_split(np.arange(features), parties)
    ]
    result = secagg.aggregate(parts, rule=secagg.rules.Sum(), engine=engine)
    kernel = Kernel(Table(relu), depth=20, weight_variance=1.45, bias_variance=0.28)
    accuracy = np.mean(classify(*kernels(kernel, result.weights), y) == test_y)
    print(f"accuracy on {len(test_y):,} other digits: {accuracy:.1%}")
    print(f"error bound of the inner products: {result.error_bound:.1e}")
    print(f"upload of each party: {result.upload_bytes / 1e6:.1f} MB")
    return accuracy


if __name__ == "__main__":
    main()
