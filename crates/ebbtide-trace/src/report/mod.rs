//! Self-contained HTML pages, which work offline and follow the reader's light or dark theme.

mod area;
mod axis;
mod bars;
mod comparison;
mod inspection;
mod markup;
mod replay;
mod terminal;

pub use comparison::{ComparedMode, Comparison};
