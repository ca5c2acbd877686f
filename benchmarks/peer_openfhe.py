"""Time OpenFHE's CKKS at depth 0, and print the nanoseconds and bytes a value as JSON."""

import json
import random
import time

import openfhe as fhe

settings = fhe.CCParamsCKKSRNS()
settings.SetMultiplicativeDepth(0)
settings.SetScalingModSize(40)
settings.SetScalingTechnique(fhe.ScalingTechnique.FIXEDMANUAL)
settings.SetKeySwitchTechnique(fhe.KeySwitchTechnique.BV)
context = fhe.GenCryptoContext(settings)
context.Enable(fhe.PKESchemeFeature.PKE)
context.Enable(fhe.PKESchemeFeature.LEVELEDSHE)
keys, slots = context.KeyGen(), context.GetRingDimension() // 2
pieces = [[random.gauss(0, 0.01) for _ in range(slots)] for _ in range(2**18 // slots)]

marks = [time.perf_counter()]
own = [context.Encrypt(keys.publicKey, context.MakeCKKSPackedPlaintext(piece)) for piece in pieces]
sent = [fhe.Serialize(ciphertext, fhe.BINARY) for ciphertext in own]
marks.append(time.perf_counter())
totals = [
    context.EvalAdd(own[i], fhe.DeserializeCiphertextString(data, fhe.BINARY))
    for i, data in enumerate(sent)
]
marks.append(time.perf_counter())
result = [context.Decrypt(keys.secretKey, total).GetRealPackedValue() for total in totals]
marks.append(time.perf_counter())

assert abs(result[-1][-1] - 2 * pieces[-1][-1]) < 1e-4
figures = {
    step: (marks[i + 1] - marks[i]) * 1e9 for i, step in enumerate(["encrypt", "add", "decrypt"])
}
figures["bytes"] = sum(map(len, sent))
print(json.dumps({key: figure / 2**18 for key, figure in figures.items()}))
