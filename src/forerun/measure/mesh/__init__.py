"""The quality and speed of attention speculation, for many settings from one prefill."""
