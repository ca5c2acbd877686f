"""Write the files in vectors/. conformance.md describes their form."""

from vector_cases import generate, suite

if __name__ == "__main__":
    suite.write(*generate())
