"""A second implementation of spec.md, for reading and for tests. It is not for deployment.

It imports nothing from `secagg`. The modules follow the specification, and read best in this order:

    fields, ring, primitives    section 1
    messages                    section 2
    layout, parameters          section 3
    encoding, private, hashing  section 4, and decrypting a linear sum
    shares, client, intake      section 5
    query, repeats              section 6
    holder, aggregator          sections 6 to 8, and 11
    results, release            section 7
    verifier, endorsements      section 7
    ranges                      section 12
    metrics                     section 10
    models, lineage, site       section 9

One-letter names are the specification's symbols, and a `degree` is a sample count.
"""
