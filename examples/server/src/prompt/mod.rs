//! Turns a client's text or conversation into tokens.

mod messages;
mod template;
mod tokenize;

pub use self::messages::Message;
pub use self::template::ChatTemplate;
pub use self::tokenize::{Tokenizer, TooLong};
