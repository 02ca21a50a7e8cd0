"""What TSFormer does besides forecasting: pretraining, classification and detection."""
