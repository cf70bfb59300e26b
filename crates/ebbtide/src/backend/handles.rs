//! Numbers for objects. Like a driver's, they are never zero and come back into use at once.

pub(super) struct Handles<T> {
    slots: Vec<Option<T>>,
    vacant: Vec<usize>,
}

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self::new()
    }
}

fn index(handle: u64) -> usize {
    (handle as usize).wrapping_sub(1)
}

impl<T> Handles<T> {
    pub const fn new() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub fn insert(&mut self, value: T) -> u64 {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[index] = Some(value);
        index as u64 + 1
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().flatten()
    }

    pub fn get(&self, handle: u64) -> Option<&T> {
        self.slots.get(index(handle))?.as_ref()
    }

    pub fn get_mut(&mut self, handle: u64) -> Option<&mut T> {
        self.slots.get_mut(index(handle))?.as_mut()
    }

    pub fn remove(&mut self, handle: u64) -> Option<T> {
        let value = self.slots.get_mut(index(handle))?.take()?;
        self.vacant.push(index(handle));
        Some(value)
    }
}
