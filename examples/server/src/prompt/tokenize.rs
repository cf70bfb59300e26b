//! The model's tokenizer, at a cost that the context bounds.

use std::path::Path;

use aho_corasick::AhoCorasick;
use anyhow::{Result, anyhow, ensure};
use tokenizers::{Model, OffsetType, PreTokenizer};

/// A long text is measured in pieces of this size.
const PIECE_BYTES: usize = 16 << 10;
/// More tokens than a cut through a word can add.
const TOKENS_PER_CUT: usize = 16;
/// A noncharacter: Unicode sets these aside for a program's internal use.
const BREAK: char = '\u{fdd0}';

pub struct Tokenizer {
    pub inner: tokenizers::Tokenizer,
    special_tokens: AhoCorasick,
    context: usize,
}

/// A text is over the context, which this holds.
#[derive(Debug)]
pub struct TooLong(usize);

impl std::fmt::Display for TooLong {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the prompt alone is over the context of {} tokens", self.0)
    }
}

impl Tokenizer {
    pub fn read(folder: &Path, context: usize) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let read = || {
            let mut inner: tokenizers::Tokenizer = crate::model::read_text(&path)?.parse()?;
            // Some files ask for both, which would change a prompt without telling anyone.
            inner.with_padding(None).with_truncation(None)?;
            let added = inner.get_added_tokens_decoder().into_values();
            let special = added.filter(|token| token.special).map(|token| token.content);
            tokenizers::Result::Ok(Self {
                special_tokens: AhoCorasick::new(special)?,
                inner,
                context,
            })
        };
        read().map_err(|error| anyhow!("{}: {error}", path.display()))
    }

    /// A plain prompt, with the start token if the model has one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.check_length(text)?;
        Ok(self.inner.encode_fast(text, true).map_err(cannot_tokenize)?.get_ids().to_vec())
    }

    /// Breaks up each special token in `text`, so that [`Self::encode_chat`] reads it as text.
    /// Otherwise a message could end its own turn and speak as the system.
    pub(super) fn escape(&self, text: &str) -> String {
        let found = self.special_tokens.find_overlapping_iter(text);
        let starts: std::collections::HashSet<_> = found.map(|token| token.start()).collect();
        let broken = |(at, c)| [Some(c), starts.contains(&at).then_some(BREAK)];
        text.char_indices().flat_map(broken).flatten().collect()
    }

    /// A template's output, which has its own start token.
    pub(super) fn encode_chat(&self, text: &str) -> Result<Vec<u32>> {
        self.check_length(text)?;
        let Self { inner, .. } = self;
        // The steps of `encode`, with the breaks mended once the special tokens have been found.
        let encode = || {
            let mut parts =
                inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
            parts.normalize(|part| {
                part.filter(|c| c != BREAK);
                Ok(())
            })?;
            if let Some(splitter) = inner.get_pre_tokenizer() {
                splitter.pre_tokenize(&mut parts)?;
            }
            parts.tokenize(|word| inner.get_model().tokenize(word.get()))?;
            parts.into_encoding(None, 0, OffsetType::None)
        };
        Ok(encode().map_err(cannot_tokenize)?.get_ids().to_vec())
    }

    /// Tokenizing takes hundreds of bytes of memory for each byte, so a long text is first counted
    /// a piece at a time, only as far as the context. Its size would not do: one token can be
    /// hundreds of bytes.
    fn check_length(&self, mut text: &str) -> Result<()> {
        let mut tokens = 0;
        while let Some((cut, _)) = text.char_indices().find(|&(at, _)| at >= PIECE_BYTES) {
            // An error may be the cut's fault. If not, it comes again with the whole text.
            let count = self.inner.encode_fast(&text[..cut], false).map_or(0, |piece| piece.len());
            tokens += count.saturating_sub(TOKENS_PER_CUT);
            ensure!(tokens <= self.context, TooLong(self.context));
            text = &text[cut..];
        }
        Ok(())
    }
}

fn cannot_tokenize(error: tokenizers::Error) -> anyhow::Error {
    anyhow!("cannot tokenize: {error}")
}
