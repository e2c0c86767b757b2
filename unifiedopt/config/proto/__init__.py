"""The configs of EasyRec and the Object Detection API, which share most of their messages."""
