"""The aggregator's role. Begin with role.py, which calls on the rest in the order of a round:

stage.py           collects the statements, if the round sets its own ranges, and then the uploads
intake.py          checks and keeps those
norms.py           sets a robust round's limit from the statements
share_exchange.py  hands the key holders their shares
gram_exchange.py   measures a robust round's updates, and runs the rule
sum_exchange.py    asks for the sum of the cohort's keys
decryption.py      decrypts the sum of the ciphertexts with it

A linear round's statements go through the same exchanges as its uploads.
"""
