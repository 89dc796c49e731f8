//! Cross-memory attach.
