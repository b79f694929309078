"""Everything that talks to other ranks. No other part of the library issues a collective."""
