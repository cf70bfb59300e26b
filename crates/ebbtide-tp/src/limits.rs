//! The sizes that a workload can run, and the ranks can divide.

use crate::shape::Shard;
use crate::{Error, Result, Workload};

pub(crate) const MAX_LAYERS: usize = 1 << 12;
const MAX_WIDTH: usize = 1 << 20;

impl Shard<'_> {
    /// Says why the ranks cannot run this. The other methods may be called only after it.
    pub fn check(&self) -> Result<()> {
        let Self { model, world, .. } = *self;
        let mut sizes = vec![
            ("number of layers", model.layers, MAX_LAYERS),
            ("hidden size", model.hidden, 1 << 16),
        ];
        let mut divided = vec![("hidden size", model.hidden)];
        if self.workload == Workload::Block {
            if let Some(cause) = &model.source.block_error {
                return Err(Error::Input(format!(
                    "{}: for the block workload, {cause}",
                    model.name
                )));
            }
            let queries = model.heads.saturating_mul(model.head_width);
            sizes.push(("width of all attention heads", queries, MAX_WIDTH));
            sizes.push(("number of key-value heads", model.kv_heads, model.heads));
            divided = vec![("attention heads", model.heads)];
            // With more ranks than key-value heads, several ranks hold a copy of each.
            if !world.is_multiple_of(model.kv_heads) {
                divided.push(("key-value heads", model.kv_heads));
            }
            let mut widths = Vec::new();
            if self.experts().is_none_or(|experts| !experts.dense_layers.is_empty()) {
                widths.push(("intermediate size", model.intermediate));
            }
            if let Some(experts) = self.experts() {
                // With the limit on widths, this keeps a weight's rows countable in 32 bits.
                sizes.push(("number of experts", experts.count, 1 << 11));
                sizes.push(("number of experts for each token", experts.per_token, experts.count));
                widths.push(("experts' intermediate size", experts.intermediate));
                let shared = ("shared experts' intermediate size", experts.shared_intermediate);
                widths.extend((shared.1 > 0).then_some(shared));
            }
            sizes.extend(widths.iter().map(|&(what, width)| (what, width, MAX_WIDTH)));
            divided.extend(widths);
        }
        if let Some((what, value, most)) =
            sizes.iter().find(|(_, n, most)| !(1..=*most).contains(n))
        {
            return Err(Error::Input(format!("the {what} must be from 1 to {most}, not {value}")));
        }
        match divided.into_iter().find(|(_, value)| !value.is_multiple_of(world)) {
            Some((what, value)) => Err(Error::Input(format!(
                "{world} ranks do not divide the {what} of {} ({value})",
                model.name
            ))),
            None => Ok(()),
        }
    }
}
