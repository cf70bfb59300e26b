//! One conformance suite for every ebbtide backend.
