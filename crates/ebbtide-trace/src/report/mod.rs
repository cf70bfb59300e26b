//! Self-contained HTML pages, which work offline and follow the reader's light or dark theme.

mod comparison;

pub use comparison::{ComparedMode, Comparison};
