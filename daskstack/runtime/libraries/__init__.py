"""What joblib and xgboost need in order to work with groups that grow and shrink."""
