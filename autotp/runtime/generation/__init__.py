"""What ``generate`` needs: caches of keys and values, and the replay of a decoding step."""
