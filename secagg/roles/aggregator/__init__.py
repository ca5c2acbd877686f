"""The aggregator's role. Begin with role.py, which calls on the rest in the order of a round:

intake.py          checks and keeps the uploads
share_exchange.py  hands the key holders their shares
gram_exchange.py   measures a robust round's updates, and runs the rule
sum_exchange.py    asks for the sum of the cohort's keys
decryption.py      decrypts the sum of the ciphertexts with it
"""
