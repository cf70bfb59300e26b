//! Turns tokens into text as they come.

use anyhow::{Result, anyhow};
use tokenizers::Tokenizer;

use crate::scheduler::Token;

/// Holds back what may yet become part of a character or of a stop string.
#[derive(Default)]
pub struct Text {
    stops: Vec<String>,
    hides_end_token: bool,
    held: String,
    recent_tokens: Vec<u32>,
    decoded: String,
    decoded_tokens: usize,
}

impl Text {
    /// The end of the prompt decides whether the first word needs a space before it.
    pub fn new(stops: &[String], prompt: &[u32]) -> Self {
        let recent_tokens = prompt[prompt.len().saturating_sub(4)..].to_vec();
        Self { stops: stops.to_vec(), recent_tokens, ..Self::default() }
    }

    pub fn reply(stops: &[String]) -> Self {
        Self { hides_end_token: true, ..Self::new(stops, &[]) }
    }

    /// The text that is now certain, and whether a stop string ended it.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: &Token) -> Result<(String, bool)> {
        if self.hides_end_token && token.finish_reason == Some("stop") {
            return Ok(self.release("", true));
        }
        let (token, last) = (token.id, token.finish_reason.is_some());
        let Self { recent_tokens, decoded, decoded_tokens, .. } = self;
        let new = tokenizers::step_decode_stream(
            tokenizer,
            vec![token],
            true,
            recent_tokens,
            decoded,
            decoded_tokens,
        )
        .map_err(|error| anyhow!("cannot decode token {token}: {error}"))?;
        Ok(self.release(&new.unwrap_or_default(), last))
    }

    fn release(&mut self, new: &str, last: bool) -> (String, bool) {
        self.held.push_str(new);
        let stop = self.stops.iter().filter_map(|stop| self.held.find(stop)).min();
        let may_begin_stop =
            |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let doubt = self.held.char_indices().map(|(at, _)| at).find(may_begin_stop);
        let certain = stop.or(doubt.filter(|_| !last)).unwrap_or(self.held.len());
        (self.held.drain(..certain).collect(), stop.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_string_split_over_tokens_is_never_shown() {
        let mut text = Text::new(&["é!".into()], &[]);
        assert_eq!(text.release("café", false), ("caf".into(), false));
        assert_eq!(text.release("s é", false), ("és ".into(), false));
        assert_eq!(text.release("! more", false), (String::new(), true));
    }

    #[test]
    fn the_last_token_releases_a_stop_string_that_never_came() {
        assert_eq!(Text::new(&["ab".into()], &[]).release("xa", true), ("xa".into(), false));
    }
}
