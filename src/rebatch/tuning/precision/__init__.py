"""Choose, layer by layer, the lower precisions that are fastest inside an error budget."""
