//! Short programs that embed ebbtide.
