"""Pure decisions about MIG: which instances fit on a GPU, and the steps that create them."""
