"""The quantizers with which other libraries export weights. None has GEMMs or layers here."""
